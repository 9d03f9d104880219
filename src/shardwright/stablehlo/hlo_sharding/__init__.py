"""XLA's HloSharding: the value, its text and its proto. Each module imports only those below it.

| module | its job |
|---|---|
| `hlo` | the public class `HloSharding` |
| `text`, `proto`, `meshes` | between a record and text, an OpSharding message, or a sharding on a mesh |
| `normalize` | make a record of tiles, in the form that XLA's parser would give it |
| `record` | the plain data of a sharding, and how it prints |
| `named`, `iota`, `messages` | the form with named axes; ranges of devices; protobuf's classes |

`proto` and `messages` load protobuf, so others import them only when they are needed.
"""
