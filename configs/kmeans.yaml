# Three clusters of scikit-learn's 178 wines. The cultivar is not among the features.
#   rbf-torch fit --config configs/kmeans.yaml
seed_everything: 0
model:
  class_path: rbf_torch.lightning.KMeansModule
  init_args:
    n_clusters: 3
data:
  dataset: wine
  standardize: true
