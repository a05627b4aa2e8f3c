"""The sampler's process: answers on its standard streams until the daemon closes them."""

import contextlib
import os
import sys
import traceback
import warnings

import optuna

from hpd.model.events import SamplerFailed, Suggested
from hpd.protocol import framing
from hpd.samplers.messages import Ask, Close, Learn, Open
from hpd.samplers.optuna_sampler import Search


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library's print must not land among the frames
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    searches: dict[int, Search] = {}
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            match framing.read(sys.stdin.buffer, Open | Learn | Close | Ask):
                case Open(study, spec, memo):
                    searches[study] = Search(spec, memo)
                case Learn(study, trials):
                    for trial in trials:
                        searches[study].learn(trial)
                case Close(study):
                    searches.pop(study, None)
                case Ask(study):
                    answers.write(framing.encode(_suggest(study, searches[study])))
                    answers.flush()
                    with contextlib.suppress(Exception):  # the next suggestion would report it
                        searches[study].prepare()


def _suggest(study: int, search: Search) -> Suggested | SamplerFailed:
    try:
        return search.suggest(study)
    except Exception as error:
        traceback.print_exc()
        return SamplerFailed(study, f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
