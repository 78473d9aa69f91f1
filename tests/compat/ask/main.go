// Command ask makes two requests that the first release cannot serve, and prints the outcome of each.
// No binding can be made to show them, because the services do without when a peer is older.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"podlink/engine/fabric/tcp"
	"podlink/engine/link"
	"podlink/engine/rpc"
	"podlink/engine/status"
)

func main() {
	hub := rpc.NewHub(link.Config{Fabric: tcp.New(tcp.Config{})})
	defer hub.Close()
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	session, err := hub.Connect(ctx, os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	_, err = session.Call(ctx, rpc.Request{Method: "feed.ping"})
	report(err)
	report(session.Require(rpc.FeatureColumns, "a list in columns"))
}

func report(err error) {
	if err == nil {
		fmt.Println(status.OK)
	} else {
		fmt.Println(status.CodeOf(err), err)
	}
}
