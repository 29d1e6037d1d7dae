"""The entry point of the `mconv` command. It imports nothing until Ctrl-C is taken care of."""


def main() -> None:
    try:
        from mconv.cli import interrupts

        interrupts.install()
    except KeyboardInterrupt:
        raise SystemExit(130) from None

    import gc
    import os

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start threads that mconv has no work for
    gc.set_threshold(1_000_000)  # a graph only grows, so looking for garbage in it is wasted
    from mconv.cli.arguments import group

    try:
        group(prog_name="mconv")
    finally:
        gc.freeze()  # spares the exit a walk over the whole graph
