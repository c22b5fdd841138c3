"""What `select` says of a view: the documents and tokens that each step removed."""

from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import counted


def summary_lines(selection: Json) -> list[str]:
    """`selection` is as the view's manifest has it. A share is of what came to that step."""
    documents, tokens = selection["documents"], selection["tokens"]
    lines = [f"From {counted(documents, 'document')}, {counted(tokens, 'token')}:"]
    for step in selection["steps"]:
        fewer_documents, fewer_tokens = step["documents_removed"], step["tokens_removed"]
        if min(fewer_documents, fewer_tokens) < 0:  # by repeats
            lines.append(
                f"  {step['step']} gave {counted(documents - fewer_documents, 'document')}, "
                f"{counted(tokens - fewer_tokens, 'token')}."
            )
        else:
            lines.append(
                f"  {step['step']} removed {_share(fewer_documents, documents, 'document')}, "
                f"{_share(fewer_tokens, tokens, 'token')}."
            )
        lines += [f"    {note}" for note in step.get("notes", ())]
        documents, tokens = documents - fewer_documents, tokens - fewer_tokens
    return lines


def _share(part: int, whole: int, noun: str) -> str:
    return f"{counted(part, noun)} ({part / max(whole, 1):.1%})"
