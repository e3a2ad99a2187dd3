from moezoo.cli import main

main()
