"""The reasons for which a record gives no conversation, as the account names them."""

from typing import TYPE_CHECKING

from mmbpe.corpus.account import Unusable

if TYPE_CHECKING:
    from mmbpe.corpus.context import ReadContext

NO_SHAPE = "no known shape"
NO_ANSWER = "no answer"
EMPTY_ANSWER = "empty answer"
REJECTED = "rejected by the template"
LOST = "not written by the template"
NO_STOP = "no stop token"
NO_MASK = "mask not certain"
UNWANTED = "marked not to learn"  # the only one that is no fault
OF_THE_CHECK = (EMPTY_ANSWER, LOST, NO_STOP, NO_MASK)

UNCERTAIN = Unusable("its learned tokens cannot be found for certain", NO_MASK)


def leave_out(context: "ReadContext", place: str, fault: Unusable) -> None:
    """Enter a record that was a good one to its reader."""
    context.account.documents -= 1
    if fault.reason == UNWANTED:
        context.account.reasons[UNWANTED] += 1
    else:
        noun, number = place.split()
        context.skip(noun, int(number), fault)
        context.account.records -= 1
