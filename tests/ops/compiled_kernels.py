"""Run as a module: compiles the kernels for a GPU that need not be here, and prints a JSON report.

The launchers run on CPU tensors as they would on a GPU, so the arguments and their specialisation
are the real ones. Only the driver is a stand-in, and the launch itself is left out.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from rbf_torch.basis_functions import BASES_AND_LOGARITHMS as BASES
from rbf_torch.ops.kernels import gram
from rbf_torch.ops.kernels.launcher import Kernel
from rbf_torch.ops.kernels.neighbors import iteration, search, seeding, splits
from rbf_torch.ops.kernels.rbf.basis_functions import evaluate_basis
from rbf_torch.ops.kernels.rbf.design_matrix import DesignMatrix, get_variant
from rbf_torch.ops.rbf.parameters import RBFParameters

SINGLE_TF32 = r"inputPrecision = tf32 : tensor<\w+xf32>"
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9_]+)([^;]*);")
# Instructions for each pair in a main loop on an H100, by the feature count and the kernel.
INSTRUCTION_LIMITS = {
    ("gaussian 16", "multiply_activations", True): 10.0,
    ("gaussian 64", "multiply_activations", True): 11.6,
    ("gaussian 16", "compute_gradients", True): 21.8,
    ("gaussian 16", "compute_gradients", False): 33,
    ("K-means 16", "assign_rows", None): 12.0,
    ("search 128", "assign_rows", None): 13.3,
}


@triton.jit
def evaluate_in_place(u, VARIANT: tl.constexpr):
    pointers = u + tl.arange(0, 128)
    exponent, value, derivative = evaluate_basis(tl.load(pointers), VARIANT)
    tl.store(pointers, exponent + value + derivative)


def make_parameters(
    feature_count, basis="gaussian", width_count=1, normalize=False, dtype=torch.float32
):
    centers, width = (
        torch.ones(48, feature_count, dtype=dtype),
        torch.ones(48, width_count, dtype=dtype),
    )
    return RBFParameters(centers, width, BASES[basis], normalize, True)


def run_rbf(row_count, feature_count, output_count=0, **options):
    parameters = make_parameters(feature_count, **options)
    # A slice starts at an address that depends on the row count.
    x = torch.ones(2 * row_count, feature_count, dtype=parameters.centers.dtype)[row_count:]
    design, weight = DesignMatrix(x, parameters), torch.ones(48, max(output_count, 1))
    out = design.multiply(weight)
    if not output_count:
        out, weight = design.store_activations(), None
    design.compute_gradients(out, weight, out, (True,) * 3)


def run_search(row_count, feature_count, dtype=torch.float32):
    x, centers = (
        torch.ones(1, row_count, feature_count, dtype=dtype),
        torch.ones(1, 9, feature_count),
    )
    (kernels := search.KernelSearch(x, centers[:, :1])).quick(centers)
    return kernels, centers


def run_kmeans(row_count, feature_count):
    (kernels, centers), weight = run_search(row_count, feature_count), torch.ones(1, row_count)
    sums = search.ClusterSums(kernels, weight.double(), centers[:, :1], 9)
    iteration.LloydIteration(sums, centers, True, 0.0, 0.0, 0.0)._launch_step()
    seeding.run_greedy_rounds(kernels.x, weight, weight, [(1, 1)], None)
    splits.split_clusters(
        kernels.x, None, weight.long(), weight, centers, centers[..., 0], (2, 0.0)
    )


# Between them these take every branch of the kernels, and every block configuration.
CASES = {
    "gaussian 16": lambda count: run_rbf(count, 16),
    "gaussian 64": lambda count: run_rbf(count, 64),
    "gaussian 128": lambda count: run_rbf(count, 128),
    "gaussian 300": lambda count: run_rbf(count, 300, dtype=torch.bfloat16),
    "widest readout": lambda count: run_rbf(
        count, 64, 64, basis="laplacian", width_count=64, normalize=True
    ),
    "K-means 16": lambda count: run_kmeans(count, 16),
    "search 128": lambda count: run_search(count, 128, torch.float16),
    "search 2051": lambda count: run_search(count, 2051, torch.uint8),
    "gram": lambda count: gram.add_lower_gram(torch.ones(9, 9).double(), torch.ones(9, count), 9),
}


def disassemble(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True
        )


def list_main_loop(kernel):
    """Return the instructions of the innermost loop with a tensor-core product."""
    code = [
        (int(address, 16), *rest)
        for address, *rest in INSTRUCTION.findall(disassemble(kernel, "-sass"))
    ]
    branches = [
        (int(target.split("0x")[-1], 16), end) for end, name, target in code if name == "BRA"
    ]
    loops = [
        [name for address, name, _ in code if start <= address <= end] for start, end in branches
    ]
    return min((loop for loop in loops if "HGMMA" in loop), key=len, default=[])


def describe_variants(variants, config, instruction_limit):
    kernel = variants[0]
    report = {
        "variant_count": len({variant.hash for variant in variants}),
        "shared_bytes": kernel.metadata.shared,
        # The interpreter cannot show this: it multiplies in full float32 whatever is asked.
        "has_single_tf32": bool(re.search(SINGLE_TF32, kernel.asm["ttir"])),
        "instruction_limit": instruction_limit,
    }
    if kernel.metadata.target.arch == 90 and (loop := list_main_loop(kernel)):
        report["spill_count"] = loop.count("LDL") + loop.count("STL")
        pairs_per_thread = config.outer * config.inner / (32 * config.num_warps)
        report["instructions_per_pair"] = len(loop) / pairs_per_thread
    return report


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=int, get_current_stream=int, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    compiled, report = {}, {}

    def compile_only(kernel, grid, config, tensors, scalars, constants=()):
        arguments = (*tensors, *scalars, *constants, config.outer, config.inner)
        for_rows = dict(zip(kernel.parameter_names, arguments)).get("FOR_ROWS")
        key = (
            kernel.name,
            for_rows,
            config,
            constants,
            *(t if t is None else t.dtype for t in tensors),
        )
        compiled.setdefault(key, []).append(
            kernel.function.warmup(*arguments, grid=grid, **config.options)
        )

    Kernel.launch = compile_only
    for case, run in CASES.items():
        compiled.clear()
        for row_count in (1, 48, 1001):
            run(row_count)
        for index, ((name, for_rows, config, *_), variants) in enumerate(compiled.items()):
            limit = INSTRUCTION_LIMITS.get((case, name, for_rows))
            report[f"{case}: {name} {index}"] = describe_variants(variants, config, limit)
    for basis in BASES:
        evaluate_in_place.warmup(torch.ones(128), get_variant(make_parameters(1, basis)), grid=(1,))
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
