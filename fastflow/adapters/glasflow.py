"""The layers of glasflow: its fork of nflows, and an affine coupling of its own."""

from glasflow.nflows import transforms
from glasflow.transforms import coupling

from fastflow.adapters import nflows_family as family
from fastflow.adapters.replacement import subclasses


class GlasflowAffineCouplingTransform(family.AffineCoupling, coupling.AffineCouplingTransform):
    """Pickle needs a name apart from the fork's class, which glasflow's own extends."""


REPLACEMENTS = (GlasflowAffineCouplingTransform, *subclasses(globals(), family.layers(transforms)))
RELATIVES = family.relatives(transforms)
