from . import main

main(prog_name="vrambudget-agent")
