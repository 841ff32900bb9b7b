# A hexagonal map of scikit-learn's handwritten digits. The digit only labels a picture.
#   rbf-torch fit --config configs/som.yaml
seed_everything: 0
model:
  class_path: rbf_torch.lightning.SOMModule
  init_args:
    shape: [12, 16]
    topology: hexagonal
data:
  dataset: digits
