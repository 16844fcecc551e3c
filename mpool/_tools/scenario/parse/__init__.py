"""Reading a scenario: from text to checked steps. Nothing here runs a step."""
