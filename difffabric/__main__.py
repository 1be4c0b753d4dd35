from difffabric.cli import main

main()
