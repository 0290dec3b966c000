"""Write recurrent operators as plain layers, so that their weights run in 8 bits."""
