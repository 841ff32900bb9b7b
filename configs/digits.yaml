# Classifies scikit-learn's 1,797 handwritten digits:
#   rbf-torch fit --config configs/digits.yaml
seed_everything: 0
data:
  dataset: digits
  holdout: 0.2
