"""How records are stored and read: their binary layout, the tables that hold them, and the journal."""
