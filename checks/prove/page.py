"""A proof as one page."""

# pyright: reportPrivateUsage=false
# The page is another view of `Proof`, whose fields are private only to the public API.

from ...reports.page import badge, document, escaped, preformatted, table
from ..check.report import describe_notes
from .report import COLUMNS, FREE_INPUTS, Proof


def page(proof: Proof, title: str) -> str:
    rows = [
        (number, escaped(x.name), badge(x.verdict), *x.row()[2:], escaped(x.reason))
        for number, x in enumerate(proof._layers, 1)
    ]
    parts = {
        "Layers": table(("#", *COLUMNS, "reason"), rows, "prose") if rows else "",
        "Notes": preformatted(describe_notes([], proof._unverified)),
    }
    return document(title, proof.verdict, [proof._summary(), FREE_INPUTS], parts)
