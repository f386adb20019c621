"""The .nnf and .sdd formats, in which other tools store circuits."""
