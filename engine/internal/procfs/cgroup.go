package procfs

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Cgroups returns the folders of this process's control group and of its visible
// ancestors, in either version. A limit in any of them binds the process.
func Cgroups(controller string) []string {
	// Without these files there are no groups to find.
	groups, _ := os.ReadFile("/proc/self/cgroup")
	mounts, _ := os.ReadFile("/proc/self/mountinfo")
	return findCgroups(controller, string(groups), string(mounts))
}

func findCgroups(controller, groups, mounts string) (folders []string) {
	names := func(list string) bool { return slices.Contains(strings.Split(list, ","), controller) }
	own := map[string]string{} // by the type of the file system
	for line := range strings.SplitSeq(groups, "\n") {
		switch fields := strings.SplitN(line, ":", 3); {
		case len(fields) < 3:
		case fields[1] == "":
			own["cgroup2"] = fields[2]
		case names(fields[1]):
			own["cgroup"] = fields[2]
		}
	}
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace
	for line := range strings.Lines(mounts) {
		before, after, _ := strings.Cut(line, " - ")
		mount, system := strings.Fields(before), strings.Fields(after)
		if len(mount) < 5 || len(system) < 3 || own[system[0]] == "" || system[0] == "cgroup" && !names(system[2]) {
			continue
		}
		// A container is shown only a part of the tree.
		below, err := filepath.Rel(unescape(mount[3]), own[system[0]])
		if err != nil || !filepath.IsLocal(below) {
			continue
		}
		point := unescape(mount[4])
		for ; below != "."; below = filepath.Dir(below) {
			folders = append(folders, filepath.Join(point, below))
		}
		folders = append(folders, point)
	}
	return folders
}
