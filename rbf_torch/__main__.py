"""`python -m rbf_torch` is the `rbf-torch` command."""

from rbf_torch.cli import main

if __name__ == "__main__":
    main()
