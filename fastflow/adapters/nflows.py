"""The layers of nflows, which sbi uses."""

from nflows import transforms

from fastflow.adapters import nflows_family as family
from fastflow.adapters.replacement import subclasses

REPLACEMENTS = subclasses(globals(), family.layers(transforms))
RELATIVES = family.relatives(transforms)
