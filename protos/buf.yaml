version: v2
lint:
  use:
    - STANDARD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
    - COMMENT_ENUM
  ignore:
    - inference # its names are fixed by the Open Inference Protocol
breaking:
  use:
    - FILE
