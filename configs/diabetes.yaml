# Regression, in closed form alone, on scikit-learn's 442 diabetes patients:
#   rbf-torch fit --config configs/diabetes.yaml
seed_everything: 0
model:
  solver: lstsq
data:
  dataset: diabetes
  holdout: 0.2
