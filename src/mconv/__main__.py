try:
    from mconv.cli import main
except KeyboardInterrupt:
    raise SystemExit(130) from None

main()
