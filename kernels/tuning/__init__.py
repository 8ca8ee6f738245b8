"""`tp-engine tune`: the search for a card's fastest tiles, and the checks that each candidate must pass."""
