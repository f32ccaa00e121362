"""Advice on a kernel that the user already has.

checks.py has one function for each usual fault, which proposes fixes. advice.py simulates those fixes to
price each fault, and findings.py has the records that it returns.
"""
