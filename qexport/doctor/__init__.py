"""`qexport doctor`: checks a machine, and running engines, before a long job."""
