"""`run_code`: programs that Claude writes over an agent's tools.

A program is a sub-agent with an interpreter in place of the model. Each of its turns is a stage: it runs
until it is blocked, and its pending calls become the next round.
"""
