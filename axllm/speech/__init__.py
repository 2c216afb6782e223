"""From a recording to text: decoding, features, and the rules of each speech family."""
