"""The worker: a file comes in, and pickles go out: each page, then `None` or an exception."""

import faulthandler
import gc
import pickle
import sys
import warnings

from . import convert

converter, seconds = sys.argv[1:]
faulthandler.dump_traceback_later(float(seconds), exit=True)  # even from inside compiled code
gc.set_threshold(100_000)  # parsers build large trees, which each collection would walk
warnings.simplefilter("ignore")  # the application's PYTHONWARNINGS may make errors of them
sys.modules["numpy"] = None  # type: ignore[assignment]  # openpyxl would load it, only for writing
ending: Exception | None = None
try:
    for page in convert(converter, sys.stdin.buffer.read()):
        pickle.dump(page, sys.stdout.buffer)
except (ModuleNotFoundError, MemoryError) as error:
    ending = error
except Exception as error:  # unpickling a parser's own error would import the parser
    ending = ValueError(str(error) or type(error).__name__)
pickle.dump(ending, sys.stdout.buffer)
sys.stdout.buffer.flush()
