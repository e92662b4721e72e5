from w2t_cli.main import main

main()
