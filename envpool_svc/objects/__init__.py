"""Looks into the user's code and objects, and pickles them. Nothing here is public.

Factories, module settings, policies and saved envs all travel between processes by means of this package.
"""
