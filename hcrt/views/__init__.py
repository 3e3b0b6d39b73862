"""How a run is shown: in words, as a screen, and as a web page. All of it is made from the run directory."""
