from dinfer.cli.main import main

main()
