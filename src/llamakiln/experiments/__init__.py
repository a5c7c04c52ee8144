"""Long series of builds and trials: upgrade, bisect, compare and tune."""
