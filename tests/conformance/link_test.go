package conformance

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"podlink/engine/link"
	"podlink/hccl"
	hccltest "podlink/tests/hccl"
)

type linkVectors struct {
	Format    int
	Sentinel  int32
	Scenarios []struct {
		Name  string
		Steps []linkStep
	}
}

type linkStep struct {
	Do          string
	Hex         string
	Addr        string
	Peer        string
	DeviceIndex int64  `json:"device_index"`
	ClusterID   uint64 `json:"cluster_id,string"`
	Decoded     struct {
		TimeoutMicros uint64 `json:"timeout_us,string"`
	}
	Script []struct {
		Call      string
		Peer      string
		LocalPort int `json:"local_port"`
		Returns   []any
	}
	Expected struct {
		Status                              *int32
		Results                             []int32
		Linked, Open, Bound, Dialed, Misuse []string
		Sent, Closed                        [][2]any
		Counters                            [4]int64
	}
}

func TestLinkVectors(t *testing.T) {
	var vectors linkVectors
	loadVectors(t, "link.json", &vectors)
	require.Equal(t, 1, vectors.Format)
	require.NotEmpty(t, vectors.Scenarios)
	for _, scenario := range vectors.Scenarios {
		t.Run(scenario.Name, func(t *testing.T) {
			t.Parallel()
			device := hccltest.New(t, hccltest.Solo)
			fabric := hccl.New(hccl.Config{Library: device.Library, Insecure: true})
			r := &linkReplay{t: t, device: device, handler: link.NewHandler(link.Config{Fabric: fabric}), sentinel: vectors.Sentinel}
			defer r.handler.Close()
			defer device.Script()
			for i, step := range scenario.Steps {
				r.replay(step, fmt.Sprintf("step %d (%s)", i, step.Do))
			}
		})
	}
}

type linkReplay struct {
	t        *testing.T
	device   *hccltest.Device
	handler  *link.Handler
	sentinel int32
	held     *link.Operation
}

// linkEffects is what a step leaves to be seen, with every list sorted.
type linkEffects struct {
	Linked, Open, Unread, Bound, Dialed, Sent, Closed, Misuse []string
	Counters                                                  [4]int64
}

func (r *linkReplay) replay(step linkStep, where string) {
	var rules []string
	for _, rule := range step.Script {
		rules = append(rules, fmt.Sprintln(rule.Call, cmp.Or(rule.Peer, "*"), rule.LocalPort, words(rule.Returns...)))
	}
	r.device.Script(rules...)
	before := r.counters()
	r.act(step, where)

	e := step.Expected
	want := linkEffects{
		Linked: distinct(e.Linked), Open: sorted(e.Open), Bound: distinct(e.Bound), Dialed: distinct(e.Dialed),
		Sent: sortedPairs(e.Sent), Closed: sortedPairs(e.Closed), Misuse: sorted(e.Misuse), Counters: e.Counters,
	}
	// The server works in the background. It has settled when it shows what is expected and stays so.
	events := hccltest.Report{}
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if assert.ObjectsAreEqual(want, r.effects(events, before)) {
			break
		}
	}
	time.Sleep(10 * time.Millisecond)
	require.Equal(r.t, want, r.effects(events, before), where)
}

func (r *linkReplay) act(step linkStep, where string) {
	t := r.t
	data, err := hex.DecodeString(step.Hex)
	require.NoError(t, err, where)
	start := time.Now()
	answered := func(code link.Code, defaultTimeout time.Duration) {
		require.Equal(t, step.Expected.Status, (*int32)(&code), where)
		if code == link.TimedOut {
			require.GreaterOrEqual(t, time.Since(start), link.Timeout(step.Decoded.TimeoutMicros, defaultTimeout), where)
		}
	}
	switch step.Do {
	case "request":
		results := [link.MaxEntries]int32(slices.Repeat([]int32{r.sentinel}, link.MaxEntries))
		answered(r.handler.HandleRequest(data, &results, step.DeviceIndex), 3*time.Second)
		require.Equal(t, step.Expected.Results, results[:], where)
	case "check_link":
		answered(r.handler.HandleCheck(data), time.Second)
	case "listen":
		_, err = r.handler.Listen(step.Addr)
	case "accept":
		r.device.Arrive(step.Peer)
		r.device.Inject(step.Peer, data)
	case "peer_send":
		r.device.Inject(step.Peer, data)
	case "poll":
	case "hold":
		l := r.handler.Find(step.ClusterID, true)
		require.NotNil(t, l, where)
		r.held, err = l.Hold(context.Background())
	case "release":
		r.held.Release()
	default:
		t.Fatalf("%s: unknown action", where)
	}
	require.NoError(t, err, where)
}

func (r *linkReplay) counters() [4]int64 {
	stats := r.handler.Stats()
	return [4]int64{stats.Linked.Succeeded, stats.Linked.Failed, stats.Unlinked.Succeeded, stats.Unlinked.Failed}
}

// effects adds the device's new events to those of the step so far.
func (r *linkReplay) effects(events hccltest.Report, before [4]int64) linkEffects {
	for kind, lines := range r.device.Events() {
		events[kind] = append(events[kind], lines...)
	}
	var linked []string
	for _, l := range r.handler.Links() {
		linked = append(linked, strconv.FormatUint(l.ClusterID(), 10))
	}
	counters := r.counters()
	for i := range counters {
		counters[i] -= before[i]
	}
	state := r.device.State()
	return linkEffects{
		Linked: distinct(linked), Open: sorted(state["open"]), Unread: state["unread"],
		Bound: distinct(events["bound"]), Dialed: distinct(events["dialed"]), Sent: sorted(events["sent"]),
		Closed: sorted(events["closed"]), Misuse: sorted(events["misuse"]), Counters: counters,
	}
}

func words(values ...any) string { return strings.TrimSuffix(fmt.Sprintln(values...), "\n") }

func sorted(list []string) []string { return slices.Sorted(slices.Values(list)) }

func distinct(list []string) []string { return slices.Compact(sorted(list)) }

func sortedPairs(pairs [][2]any) []string {
	var list []string
	for _, pair := range pairs {
		list = append(list, words(pair[:]...))
	}
	return sorted(list)
}
