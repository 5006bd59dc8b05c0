"""Documents to token ids, on all cores and in order, with a bounded amount in flight."""

import itertools
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from support.data.corpus import Document, pieces
from support.data.tokenizer import Tokenizer

_JOB = 1 << 17  # characters
_Piece = tuple[list[int] | None, str]  # the ids that open a document (None in the middle of one), and text


def _jobs(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[list[_Piece]]:
    job: list[_Piece] = []
    size = 0
    for n, document in enumerate(documents):
        opening = [i for i in (tokenizer.eos if n else None, tokenizer.bos) if i is not None]
        for i, text in enumerate(pieces(document)):
            job.append((None if i else opening, text))
            if (size := size + len(text)) >= _JOB:
                yield job
                job, size = [], 0
    if job:
        yield job


def _encode(job: list[_Piece], tokenizer: Tokenizer) -> np.ndarray:
    parts = []
    for opening, text in job:
        if opening is None and tokenizer.marks_start:  # so that the middle of a text is not taken for a start
            parts.append(tokenizer.encode("a" + text)[len(tokenizer.encode("a")) :])
        else:
            parts += [np.array(opening or [], np.uint32), tokenizer.encode(text)]
    return np.concatenate(parts, dtype=np.uint32, casting="unsafe")


def encode_documents(
    documents: Iterable[Document], tokenizer: Tokenizer, skip: int = 0
) -> Generator[np.ndarray, None, None]:
    """The ids of the documents, joined by end-of-text, in arrays. The first `skip` arrays are passed over unmade."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(cores) as pool:  # tiktoken and tokenizers both let go of the GIL
        for job in itertools.islice(_jobs(documents, tokenizer), skip, None):
            pending.append(pool.submit(_encode, job, tokenizer))
            if len(pending) > 4 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
