version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - forbidigo
    - intrange
    - nolintlint
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      rules:
        product:
          files: ["**/capi/**", "**/engine/**", "**/hccl/**", "!**/tests/**", "!$test"]
          deny:
            - pkg: math/rand
              desc: forked siblings draw the same numbers from it; use engine/internal/random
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
