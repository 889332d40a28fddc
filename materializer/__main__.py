from materializer.cli.main import main

main()
