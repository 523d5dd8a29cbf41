"""The losses that `loss=` and `family=` can name, each of which has a file in this folder."""

from lsqformula.estimators.losses.binomial import Binomial
from lsqformula.estimators.losses.gamma import Gamma
from lsqformula.estimators.losses.huber import Huber
from lsqformula.estimators.losses.negative_binomial import NegativeBinomial
from lsqformula.estimators.losses.poisson import Poisson
from lsqformula.solving.family import Family
from lsqformula.solving.loss import Loss

LOSSES: dict[str, Loss] = {"huber": Huber()}
FAMILIES: dict[str, type[Family]] = {
    family.name: family for family in (Binomial, Poisson, NegativeBinomial, Gamma)
}
