version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - copyloopvar
    - durationcheck
    - errorlint
    - forbidigo
    - intrange
    - nolintlint
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    forbidigo:
      forbid:
        - pattern: ^synctest\.Test$
          msg: use fakeclock.Run, which does not crash the race detector
  exclusions:
    presets:
      - std-error-handling

formatters:
  enable:
    - gofmt
