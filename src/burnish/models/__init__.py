"""This package loads stock transformers models and runs them on token trees and KV caches. Start at `policy`."""
