from mconv.cli import main

main()
