import java.util.HexFormat;
import org.apache.kafka.clients.producer.internals.BuiltInPartitioner;

/** Usage: PartitionOf PARTITIONS HEX_KEY... Prints the partition that Java's producer gives each key. */
public class PartitionOf {
    public static void main(String[] arguments) {
        int partitions = Integer.parseInt(arguments[0]);
        for (int i = 1; i < arguments.length; i++) {
            System.out.println(BuiltInPartitioner.partitionForKey(HexFormat.of().parseHex(arguments[i]), partitions));
        }
    }
}
