"""How to run a Case (Model), and how to run many (Runner)."""
