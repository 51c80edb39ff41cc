from busrun.cli.main import main

main()
