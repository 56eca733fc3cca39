from celeriac.cli import main

main(prog_name="celeriac")
