"""The text of `--help`. The generated one would list some eighty options of the Trainer."""

OVERVIEW = """\
usage: rbf-torch fit | test | predict [options]

Radial basis function networks, K-means and self-organising maps for tables.

  rbf-torch fit     --data.path houses.csv --data.target price --output model.ckpt
  rbf-torch test    --ckpt_path model.ckpt --data.path holdout.csv
  rbf-torch predict --ckpt_path model.ckpt --data.path new.csv --output predictions.csv
  rbf-torch export --ckpt_path model.ckpt --output model.onnx

Add --help to a command for its options."""

_READING = """\
reading, where the file leaves a doubt:
  --data.separator S   --data.header true|false   --data.decimal .|,   --data.encoding E
  --data.skip_rows N   --data.skip_footer N       --data.sheet NAME    --data.missing VALUE

other:
  --config FILE            options from a YAML file; --print_config shows them all
  --trainer.OPTION VALUE   any option of Lightning's Trainer, such as devices or accelerator"""

_FITTED = """\
  --ckpt_path FILE         the model that fit saved
  --data.path FILE         a table with the same columns, in any order"""

COMMANDS = {
    "fit": f"""\
usage: rbf-torch fit --data.path FILE --data.target COLUMN [options]

Fits a model, scores it on held-out rows, and saves it with a summary and pictures.

  --data.path FILE         .csv, .tsv, .xlsx, .parquet or .npz
  --data.dataset NAME      or: digits, iris, wine, breast_cancer, diabetes
  --data.target COLUMN     the column to predict: a name, or a position (-1 is the last)
  --output FILE            where the model goes (model.ckpt)
  --overwrite              replace files that fit did not write, too
  --data.task TASK         regression or classification (found from the target)
  --data.ignore A,B        columns to leave out
  --data.categorical A,B   columns of numbers that are categories
  --data.numeric A,B       columns to keep though they look like identifiers or dates
  --data.holdout SHARE     rows to keep out of the model for good; 0 fits once, unscored
  --data.groups COLUMN     labels, such as subjects, whose rows are held out together
  --data.validation V      time holds out the last rows, and random any (found from the rows)
  --ckpt_path FILE         resume a run that was stopped
  --seed_everything N      another seed (0)

model, all automatic by default:
  --model.solver S         lstsq (quickest), gradient or varpro
  --model.n_centers N   --model.basis B   --model.sigma W   --model.ridge R   --model.steps N
  --model KMeansModule --model.n_clusters K     K-means, which needs no target
  --model SOMModule --model.shape [ROWS,COLS]   a self-organising map
  --data.standardize true                       for those two, on columns in mixed units

{_READING}""",
    "test": f"""\
usage: rbf-torch test --ckpt_path FILE --data.path FILE [options]

Scores a model on a table that has the target.

{_FITTED}

{_READING}""",
    "export": """\
usage: rbf-torch export --ckpt_path FILE [options]

Writes a regressor or a classifier as one ONNX file, from the raw columns to the predictions.

  --ckpt_path FILE         the model that fit saved
  --output FILE            where the ONNX file goes (model.onnx)
  --overwrite              replace a file that export did not write, too""",
    "predict": f"""\
usage: rbf-torch predict --ckpt_path FILE --data.path FILE [options]

Writes a prediction for each row, in order.

{_FITTED}
  --output FILE            .csv, .tsv, .xlsx or .parquet (predictions.csv)
  --overwrite              replace a file that does not hold predictions, too

{_READING}""",
}
