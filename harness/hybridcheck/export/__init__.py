"""`export`: a failing case as a folder that needs no hybridcheck."""
