"""The `farstage` command: another name for each `python -m` entry point."""

import runpy
import sys

from engine import __version__

COMMANDS = {
    "serve": ("engine.serve", "serve a model, whole or split with friends"),
    "join": ("engine.join", "lend this machine to a friend who has invited you"),
    "invite": ("engine.invite", "show, make or withdraw invitations"),
    "status": ("engine.status", "a running server, and what limits it"),
    "cache": ("engine.cache", "what the disk holds, and freeing it"),
    "prompt": ("engine.prompt", "chat with a running server"),
    "plan": ("engine.plan", "the split, memory and speed that some hosts would give"),
    "pack": ("engine.pack", "write a layer package"),
    "train-mtp": ("engine.train_mtp", "train a draft head"),
    "keygen": ("engine.keygen", "make a cluster key"),
    "bench": ("bench.run", "compare strategies, links and servers"),
    "check": ("bench.check", "prove that splitting and speculation leave the text unchanged"),
    "simulate": ("bench.simulate", "the real scheduler against modelled hosts and links"),
    "roofline": ("bench.roofline", "one stage's step against this device's limits"),
    "gpu": ("bench.gpu", "check and time the CUDA kernels on this card"),
}


def main() -> None:
    name = sys.argv[1].replace("_", "-") if sys.argv[1:] else "--help"
    if name == "--version":
        print("farstage", __version__)
    elif name in ("-h", "--help"):
        print("usage: farstage COMMAND [--help]\n")
        print("\n".join(f"  {name:<11}{job}" for name, (_, job) in COMMANDS.items()))
    elif name in COMMANDS:
        del sys.argv[1]
        runpy.run_module(COMMANDS[name][0], run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"error: there is no command {name!r}; the commands are {', '.join(COMMANDS)}")
