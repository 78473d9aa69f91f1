package main

// #include "podlink/tensor.h"
import "C"

import "podlink/engine/tensor"

//export goPodlinkBatchNames
func goPodlinkBatchNames(batch *C.PodlinkBatch, out *C.PodlinkTensorNames, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "names")
		names, err := tensor.Names(string(hostStructure(required(batch, "batch"))), int(batch.count))
		if err == nil {
			var room recordRoom
			list := room.names(names)
			*out = C.PodlinkTensorNames{names: list.names, count: list.count, owner: room.giveAway()}
		}
		return err
	})
}

//export goPodlinkBatchFind
func goPodlinkBatchFind(batch *C.PodlinkBatch, name *C.char, out *C.size_t, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "index")
		index, err := tensor.Index(string(hostStructure(required(batch, "batch"))), int(batch.count), text(name, "name"))
		*out = C.size_t(index)
		return err
	})
}

//export goPodlinkStructureFromNames
func goPodlinkStructureFromNames(in **C.char, count C.size_t, out *C.PodlinkBytes, e *C.PodlinkError) C.PodlinkCode {
	return guard(e, func() error {
		output(out, "structure")
		if count > tensor.MaxBatchTensors {
			refuse("there are %d names, but the limit is %d", count, tensor.MaxBatchTensors)
		}
		names := make([]string, count)
		for i, name := range array(in, count, "names") {
			names[i] = text(name, "a name")
		}
		structure, err := tensor.Structure(names...)
		if err == nil {
			*out = exportText(structure)
		}
		return err
	})
}
