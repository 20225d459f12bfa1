"""How bytes hold arrays or records, whatever those mean."""
