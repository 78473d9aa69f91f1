package procfs

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAProcessFindsItsCgroupAndItsAncestors(t *testing.T) {
	const (
		unified = "30 24 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n"
		split   = "31 24 0:27 / /cg/cpu rw - cgroup cgroup rw,cpu\n32 24 0:28 / /cg/memory rw - cgroup cgroup rw,memory\n"
	)
	for _, tt := range []struct {
		name, groups, mounts string
		want                 []string
	}{
		{"version 2, nested", "0::/slurm/job_7\n", unified, []string{"/cg/slurm/job_7", "/cg/slurm", "/cg"}},
		{"version 1, nested", "5:cpu:/other\n4:memory:/job:7\n0::/\n", split, []string{"/cg/memory/job:7", "/cg/memory"}},
		{"a namespace of its own", "0::/\n", unified, []string{"/cg"}},
		{"a part of the tree is mounted", "4:cpu,memory:/docker/a/b\n", `1 2 0:3 /docker/a /c\040g rw - cgroup none rw,cpu,memory`, []string{"/c g/b", "/c g"}},
		{"another part is mounted", "0::/mine\n", "1 2 0:3 /theirs /cg rw - cgroup2 none rw\n", nil},
		{"nothing is mounted", "0::/mine\n", "1 2 0:3 / / rw - ext4 /dev/a rw\n", nil},
	} {
		t.Run(tt.name, func(t *testing.T) {
			assert.Equal(t, tt.want, findCgroups("memory", tt.groups, tt.mounts))
		})
	}
}
