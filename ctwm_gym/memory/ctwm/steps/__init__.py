"""The memory of text steps: one segmenter, one feature extractor and one renderer for prose, JSON and code.

parts, segmentation, step    a step's speakers, and its lines, sentences and JSON objects
history, table, requests     the steps so far, with the user's requests
key_scanner, keys            their words and identifiers
features, model, utility     how useful each segment is now
pool, selection              the bounded set of candidates, and the choice among them within a budget
rendering                    the verbatim transcript of any set of segments
kind, retriever              the adapters to `Kind` and `Pipeline`
"""
