import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from rbf_torch.sklearn import GRNN, PNN, SOM, KMeans, RBFClassifier, RBFFeatures, RBFRegressor

ESTIMATORS = [RBFRegressor(), RBFClassifier(), RBFFeatures(), KMeans(), SOM((1, 3)), GRNN(), PNN()]


def expected_failures(estimator):
    reason = "random draws and cross-validation see a repeated row as several rows"
    return {"check_sample_weight_equivalence_on_dense_data": reason}


@pytest.mark.filterwarnings("ignore:n_clusters is")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
