"""These tests have a process of their own, since Ray must be set up before it is imported."""

from local_ray import start_local_ray

start_local_ray()
