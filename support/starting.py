"""A script imports this first. Until `run_script` takes over, Ctrl-C then ends it with no traceback from an import."""

import signal

if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
